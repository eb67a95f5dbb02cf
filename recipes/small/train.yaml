# Second stage: the whole model learns to tell the speaker from other talkers and from listeners.
start_from: encoders
train: [stores/hdtf, stores/voxceleb, stores/grid]
repeats: [1.6, 1, 0.7]
validation: stores/validation
calibrate: true
contrastive: 0.5
augment:
  noise: noise
  noise_chance: 0.4
  noise_snr: [0, 25]
  noise_only: 0.1
  visual: false
  swap: 0.15
  splice:
    seconds: [0.4, 6]
    piece: [0.7, 4]
    speed: [0.8, 1.25]
    change: 0.45
    unseen: 0.03
    crosstalk: 0.4
    low_rate: 0.2
    live: 0.25
model:
  modality_dropout: {audio: 0.1, zeroed_audio: 0.05, face: 0.05, mouth: 0.2}
steps: 2200
batch_frames: 1500
batch_clips: 50
learning_rate: 2e-3
weight_decay: 0.1
warmup_steps: 100
final_learning_rate: 1e-5
precision: bf16-mixed
accelerator: cpu
workers: 0
seed: 1
log_every: 220
validate_every: 440
