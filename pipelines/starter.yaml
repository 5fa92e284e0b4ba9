# Trains a model from scratch with the token loss. It is the first stage of the shipped model, `starter`,
# and `starter-refine` is the last. docs/models.md lists the stages.
#
#   ct2 run starter --data.train photos --train.workers 2
#   ct2 export models:/ct2@champion -o my-model --small
#
# Training on 26,143 photos took under an hour on two Zen 5 cores that were shared with other
# processes. train.cache uses 330 kB per photo.
train:
  epochs: 5
  batch_size: 32
  size: 168
  min_area: 0.6
  views: 1
  pixels: 384
  weight_decay: 0.1
  average: 0.998
  checkpoint_every: 200
  validate_every: 400
