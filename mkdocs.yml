site_name: amp_regress
site_dir: out/site
# So that the site can also be opened from its folder.
use_directory_urls: false
theme:
  name: mkdocs
  highlightjs: false

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial/fix_a_nan.md
  - trust.md
  - How-to guides:
      - how-to/install.md
      - how-to/loss_is_nan.md
      - how-to/my_loss_changed.md
      - how-to/bf16_trains_worse.md
      - how-to/train_in_fp8.md
      - how-to/fails_on_one_gpu.md
      - how-to/large_models.md
      - how-to/allow_a_fault.md
      - how-to/guard_a_model_in_ci.md
      - how-to/record_a_long_run.md
      - how-to/run_the_nightly_matrix.md
      - how-to/check_a_real_gpu.md
      - how-to/add_a_scenario.md
      - how-to/use_from_cpp.md
  - Reference:
      - reference/causes.md
      - reference/findings.md
      - reference/outcomes.md
      - reference/catalogue.md
      - reference/scenarios.md
      - reference/command_line.md
      - reference/python.md
      - reference/cpp.md
      - reference/files.md
      - reference/ci.md
  - Explanation:
      - explanation/diagnosis.md
      - explanation/gradient_check.md
      - explanation/emulation.md
      - explanation/compiled_code.md
      - explanation/private_copies.md
      - explanation/kernels.md
      - explanation/goldens.md
      - explanation/performance.md
      - architecture.md
