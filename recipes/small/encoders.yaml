# First stage: the encoders learn which lip movement goes with which sound. Every frame is a true pair here, and the
# fusion does not run.
preset: small
model:
  modality_dropout: null
train: [stores/hdtf, stores/voxceleb, stores/grid]
repeats: [1.6, 1, 0.7]
cross_entropy: 0
contrastive: 1
augment:
  noise: noise
  noise_chance: 0.3
  noise_snr: [5, 25]
  visual: false
  splice:
    seconds: [1.2, 2.4]
    piece: [1.5, 3.5]
    speed: [0.8, 1.25]
    listener: 0
    unseen: 0
    mute: 0
    audio_gap: 0
    low_rate: 0.15
    crosstalk: 0.25
    crosstalk_snr: [-2, 15]
steps: 6500
batch_frames: 768
batch_clips: 50
learning_rate: 6e-3
weight_decay: 0.1
warmup_steps: 100
final_learning_rate: 1e-5
precision: bf16-mixed
accelerator: cpu
workers: 0
log_every: 250
validate_every: 500
