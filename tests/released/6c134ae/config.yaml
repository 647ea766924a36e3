# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
    class_path: lightning_sp24.Sparse24Callback
    init_args:
      recipe: null
      schedule:
      - start: 2
        gradient: ste
        enabled: true
        mask_interval: 1
        masked_decay: 0.05
      - start: 0.5
        gradient: dense
        enabled: true
        mask_interval: 1
        masked_decay: 0.0
      layers:
      - '*.mlp.*'
      exclude: null
      pattern: rowwise
      weight_grad: exact
      fp8: false
      backend: auto
      log_every_n_steps: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 20
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  pruned: false
data: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
