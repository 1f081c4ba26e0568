"""diffusers, timm and Ultralytics."""

from local_data import save_pictures


def test_timm_from_a_shell_script(recipe):
    for label in ("cats", "dogs"):
        save_pictures(recipe.folder / "pictures" / label, 8)
    recipe.add_script("classify.py")
    recipe.write("output/model_best.pth.tar", "a week of training")
    recipe.write(
        "run.sh", "set -e\nrm -rf output\nmkdir output\npython classify.py | tee log.txt\n"
    )
    recipe.check_healthy("bash run.sh", steps=8)
