"""diffusers, timm and Ultralytics."""

import shutil
import subprocess
import sys

import matplotlib.font_manager
from local_data import save_pictures

TINY_DETECTOR = """\
nc: 1
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C2f, [32, True]]
head:
  - [[3], 1, Detect, [nc]]
"""


def test_diffusers_under_accelerate_launch(recipe):
    save_pictures(recipe.folder / "pictures/squares", 16, size=16)
    recipe.add_script("denoise.py")
    recipe.write("sample.png", "the best sample so far")
    recipe.check_healthy("accelerate launch --mixed_precision fp16 denoise.py", steps=4)


def test_timm_from_a_shell_script(recipe):
    for label in ("cats", "dogs"):
        save_pictures(recipe.folder / "pictures" / label, 8)
    recipe.add_script("classify.py")
    recipe.write("output/model_best.pth.tar", "a week of training")
    recipe.write(
        "run.sh", "set -e\nrm -rf output\nmkdir output\npython classify.py | tee log.txt\n"
    )
    recipe.check_healthy("bash run.sh", steps=8)


def test_yolo_train(recipe):
    save_pictures(recipe.folder / "images/train", 8, size=64)
    for index in range(8):
        recipe.write(f"labels/train/{index}.txt", "0 0.5 0.5 0.5 0.5\n")
    recipe.write("data.yaml", "train: images/train\nval: images/train\nnames: [square]\n")
    recipe.write("tiny.yaml", TINY_DETECTOR)
    # It would download a font, and a model with which it tests the GPU's fp16.
    settings = recipe.home / ".config/Ultralytics"
    settings.mkdir(parents=True)
    shutil.copy(matplotlib.font_manager.findfont("DejaVu Sans"), settings / "Arial.ttf")
    (recipe.folder / "weights").mkdir()
    save = "from ultralytics import YOLO; YOLO('tiny.yaml', 'detect').save('weights/yolo26n.pt')"
    subprocess.run(
        [sys.executable, "-c", save], cwd=recipe.folder, env=recipe.environment, check=True
    )
    options = "epochs=6 imgsz=64 batch=4 nbs=4 workers=0 plots=False"
    recipe.check_healthy(f"yolo detect train model=tiny.yaml data=data.yaml {options}", steps=12)
