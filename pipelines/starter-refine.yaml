# Refines a model with LoRA and the perceptual and adversarial objectives. It is the last stage of the
# shipped model, `starter`, whose data and scores are in docs/models.md.
#
#   ct2 run starter-refine --data.train photos --train.workers 2
#
# It trains on 4 photos per second on two EPYC cores without bf16, in 2.7 GB per worker.
shard:
  min_color_variation: 4
  min_hue_spread: 8
model:
  lora_rank: 32
train:
  init: starter
  epochs: 1
  batch_size: 16
  size: 168
  min_area: 0.5
  max_aspect: 1.33
  aging: 0.15
  damage: 0.35
  lr: 5e-4
  lora_blocks: 4
  encoder_lr_scale: 0.3
  average: 0.995
  lpips_weight: 10
  adversarial_weight: 1
  smoothness_weight: 8
  chroma_weight: 2
  perceptual_size: 96
  checkpoint_every: 100
  validate_every: 400
promote:
  tolerance: 0.05  # the adversarial objective trades some LPIPS for realistic colors
