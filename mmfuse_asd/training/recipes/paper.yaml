# Section 3 of the paper, which uses one recipe for all five data sets. Paths start from `root`.
train: stores/ava-train
validation: stores/ava-val
model:
  mouth_weights: vsr_trlrs2lrs3vox2avsp_base.pth  # Auto-AVSR's checkpoint, from the working folder
  modality_dropout: {audio: 0.15, zeroed_audio: 0.10, face: 0.15, mouth: 0.15}
augment:
  noise: musan/noise
  noise_snr: [5, 20]
learning_rate: 1e-4
weight_decay: 1e-4
warmup_steps: 500
final_learning_rate: 1e-6
clip_norm: 5
precision: bf16-mixed

# The paper does not give these.
epochs: 10
batch_frames: 2000
batch_clips: 32
