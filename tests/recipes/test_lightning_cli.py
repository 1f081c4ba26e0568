"""LightningCLI, with its logs, its saved configuration and its checkpoints."""

FIT = "python main.py fit --trainer.precision 16-mixed --trainer.max_epochs 2"


def test_a_sound_fit(recipe):
    recipe.add_script("main.py")
    recipe.write("lightning_logs/version_0/config.yaml", "an earlier run")
    recipe.check_healthy(FIT, steps=8)


def test_large_features_get_their_line_and_a_fix(recipe):
    recipe.add_script("main.py")
    verdict = recipe.check(f"--explain {FIT} --model.spread 1000")
    assert (verdict.status, verdict.steps) == (1, 8)
    assert verdict.first_fault["file"].endswith("main.py")
    assert "(x * x).mean" in verdict.first_fault["code"]
    assert verdict.fixes
