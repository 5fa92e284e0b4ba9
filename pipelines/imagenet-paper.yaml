# The paper's training recipe. Settings that the paper omits come from the authors' release.
#
#   ct2 run imagenet-paper --data.train ILSVRC2012_img_train.tar --data.val ILSVRC2012_img_val.tar
#
# It has not been run: it needs ImageNet, and the paper used eight GPUs. On a CPU with random
# weights, this architecture's training step was run, and its output compared with the authors' code.
# The paper reports FID 5.51, PSNR 23.50 and colorfulness 38.48.
model:
  preset: paper
train:
  gpu: true
  epochs: 10
  batch_size: 16 # the release's README uses 48
  optimizer: sgd
  lr: 1e-3
  momentum: 0.9
  warmup: 0
  weight_decay: 0
  clip: 0
  tune_blocks: all
  encoder_lr_scale: 1
  drop_path: 0.1
  dropout: 0.1
  class_weights: true
  l1_weight: 10
  pixels: 4096
  aging: 0
  log_every: 100
  checkpoint_every: 5000
  validate_every: 5000
evaluate:
  gpu: true
  protocol: val5k
  metrics: [fid, frechet_vgg, lpips, psnr, ssim, colorfulness]
  precision: fp32
