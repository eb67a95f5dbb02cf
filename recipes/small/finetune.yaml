# Adapts the shipped `small` model to your own labelled video, prepared with `--model small`.
start_from: small
train: stores/train
validation: stores/val
calibrate: true
contrastive: 0.5
augment:
  swap: 0.25  # Without other voices on talking faces, it forgets to check whose voice it hears.
steps: 500
batch_frames: 1500
learning_rate: 5e-4
weight_decay: 0.1
warmup_steps: 50
precision: 32-true
workers: 0
validate_every: 100
