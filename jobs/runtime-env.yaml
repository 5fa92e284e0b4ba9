# The Ray runtime environment for a stage's job. Run this from the checkout:
#   ray job submit --runtime-env jobs/runtime-env.yaml -- ct2 shard my-recipe.yaml
# It uploads only the recipes in the current directory; the job uses the ct2 installed on the nodes.
# Set credentials in the nodes' environment, because Ray shows this file to every user of the cluster.
working_dir: .
excludes: ["/[!.]*", "/.??*", "!/*.yaml", "!/*.yml"] # a bare * would also exclude the directory
env_vars:
  PYTHONUNBUFFERED: "1"
