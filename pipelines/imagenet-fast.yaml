# The recommended recipe for ImageNet, or another dataset of a million photos, on one to eight GPUs.
#
#   ct2 run imagenet-fast --data.train ILSVRC2012_img_train.tar --data.val ILSVRC2012_img_val.tar
#
# It scales up the first stages of `starter`'s training. The token loss alone is dull, so follow
# it with the perceptual and adversarial objectives, in the same workdir:
#
#   ct2 run starter-refine --data.train ILSVRC2012_img_train.tar --data.val ILSVRC2012_img_val.tar \
#     --workdir runs/imagenet-fast --train.init models:/ct2@champion --train.lora_blocks all \
#     --train.batch_size 64 --train.size 224 --train.perceptual_size 128
#
# It has not been run on ImageNet or on a GPU, so it has no measured scores. Treat batch_size and lr as
# starting values.
shard:
  min_color_variation: 4
  min_hue_spread: 8
model:
  lora_rank: 32
train:
  gpu: true
  epochs: 10
  batch_size: 256
  lr: 3e-3
  min_area: 0.35
  max_aspect: 1.33
  aging: 0.15
  damage: 0.35
  lora_blocks: all
  encoder_lr_scale: 0.2
  average: 0.9995
  log_every: 50
  checkpoint_every: 1000
  validate_every: 2000
evaluate:
  gpu: true
  protocol: val5k
  metrics: [fid, frechet_vgg, lpips, psnr, ssim, colorfulness]
  precision: fp32
