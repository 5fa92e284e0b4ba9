# Runs all six stages in minutes on two cores, and fine-tunes the shipped model on your photos:
#
#   ct2 run quickstart --data.train photos --train.steps 600
#
# Without data.train, it runs a demonstration on seven sample photos from scikit-image.
# It uses only the token loss, which dulls the colors in a long run. `starter-refine` keeps them.
# To train from scratch, add: --train.init none --train.lr 2e-3
data:
  val_share: 0.2
train:
  init: starter
  steps: 20
  batch_size: 8
  size: 168
  min_area: 0.5
  lr: 5e-5
  average: 0.99
evaluate:
  metrics: [psnr, ssim, colorfulness]
