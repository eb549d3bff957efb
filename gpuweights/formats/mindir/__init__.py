"""MindSpore's MindIR models and `.ckpt` checkpoints."""
