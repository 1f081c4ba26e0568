# For ci/nightly's fuzzing.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22
  - compiler-rt=22
