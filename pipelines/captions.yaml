# Trains `starter-captions`. docs/models.md lists its training data and scores.
#
#   ct2 run captions --data.train Flickr8k/images --data.captions Flickr8k.token.txt --train.workers 2
#
# The shipped model was trained on the first stage of `starter`, where these figures were measured.
# Training took 11 minutes on two Zen 5 cores with a warm train.cache, which uses 1 MB per photo.
# Longer runs overfit: at 2,600 steps, LPIPS was worse than that of the base model.
shard:
  needs_color: true
model:
  preset: lcoder-light
  text_depth: 2
train:
  init: starter
  steps: 1100
  splice: 0.8
  batch_size: 32
  size: 168
  views: 3
  pixels: 384
  aging: 0.2
  base_lr_scale: 0
  occm_weight: 1
  weight_decay: 0.1
  average: 0.995
  checkpoint_every: 200
  validate_every: 1000
promote:
  name: ct2-captions
