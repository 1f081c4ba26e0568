# The Python tests' dependencies. They get an environment of their own so that they cannot move the
# build's pins. Keep in step with test.txt.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - accelerate=1.13.0
  - python-build
  - ipython
  - junitparser
  - libcst
  - lightning=2.6.6
  - markdown-it-py
  - numpy
  - peft=0.18.1
  - pip
  - psutil
  - pytest
  - pytest-xdist
  - safetensors
  - scikit-build-core
  - selenium
  - timm=1.0.27
  - transformers=5.17.0
  - pytorch=2.10.0=cpu_mkl*_103
  - torchvision=0.25.0=cpu*
  - mkl=2025.3.1
  - sleef=3.9.0
