# Second stage: the whole model learns to tell the speaker from other talkers and from listeners.
start_from: encoders
train: [stores/hdtf, stores/grid, stores/s1]
repeats: [2, 1, 0.4]
validation: stores/validation
calibrate: true
contrastive: 0.5
augment:
  noise: noise
  noise_chance: 0.5
  noise_snr: [0, 25]
  noise_only: 0.08
  visual: false
  swap: 0.15
  splice: {}
model:
  modality_dropout: {audio: 0.15, zeroed_audio: 0.10, mouth: 0.05}
steps: 3000
batch_frames: 1500
batch_clips: 50
learning_rate: 2e-3
weight_decay: 0.1
warmup_steps: 100
final_learning_rate: 1e-5
precision: 32-true
accelerator: cpu
workers: 0
seed: 1
log_every: 250
validate_every: 500
