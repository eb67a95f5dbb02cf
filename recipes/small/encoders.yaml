# First stage: the encoders learn which lip movement goes with which sound. Every frame is a true pair here, and the
# fusion does not run, so a second of training sees about five times as many pairs as in the second stage.
preset: small
model:
  modality_dropout: null
train: [stores/hdtf, stores/grid, stores/s1]
repeats: [2, 1, 0.4]
cross_entropy: 0
contrastive: 1
augment:
  noise: noise
  noise_chance: 0.4
  noise_snr: [5, 25]
  visual: false
  splice:
    seconds: [1.2, 2.4]
    piece: [1.0, 2.5]
    listener: 0
    unseen: 0
    mute: 0
    audio_gap: 0
    crosstalk: 0.4
    crosstalk_snr: [-2, 15]
steps: 8000
batch_frames: 1024
batch_clips: 50
learning_rate: 6e-3
weight_decay: 0.1
warmup_steps: 100
final_learning_rate: 1e-5
precision: 32-true
accelerator: cpu
workers: 0
log_every: 500
validate_every: 1000
