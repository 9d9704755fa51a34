"""`make bench`: the measurements behind BENCHMARKS.md."""

import os

# Every figure is for one core, unless it is about workers. These must be set before the tokenizers load.
os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
