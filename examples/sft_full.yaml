# Every weight in bf16, with 8-bit optimizer state, for examples/sft.py.
model: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer: {class: AdamW, state_dtype: int8, clip_norm: 1.0}
training:
  output_dir: build/sft_full
  learning_rate: 1.0e-5
  model_init_kwargs: {dtype: bfloat16}
  max_steps: 6
  save_steps: 3
  per_device_train_batch_size: 2
  max_length: 32
  max_grad_norm: 0  # The optimizer clips, with clip_norm.
  gradient_checkpointing: false
  logging_steps: 1
  report_to: none
  use_cpu: true
  bf16: false  # This is autocast, which neither run uses.
