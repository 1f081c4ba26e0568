"""The prose of `amp_regress check --help`."""

NOTES = """\
Options end where the command begins. Its input and output pass through, and the
verdict goes to standard error. `amp_regress python` is short for `check python`,
with the Python that has amp_regress.

examples:
  amp_regress check --steps 20 accelerate launch train.py --bf16
  amp_regress check --explain torchrun --nproc-per-node 2 train.py
  amp_regress check --emulate t4,a100 bash run.sh
  amp_regress check --steps 20 train.ipynb

exit status:
  0    healthy: the training was watched, and had no fault and no finding
  1    a fault, a finding, a command that failed, or a golden that differs
  2    a bad call, or the training was not seen: nothing computed, the script
       chose the CPU, it needs what cannot be emulated, a process could not be
       followed, or the scaler was still backing off
  130  Ctrl-C; the verdict covers the steps so far

your files:
  The command writes to private copies, and reaches no experiment tracker and
  no upload to the Hub. Downloads and the usual caches work. The verdict names
  the files, and --out keeps them. The exceptions are --write, and a run on a
  real GPU without --steps or --explain, which is your real training. Each
  rerun, and each GPU of a list, starts from the files as the first run found
  them. This guards against accidents, and is no security boundary. Before
  Linux 5.19 it misses static programs and raw system calls; the verdict says
  when it was weaker.

what is watched:
  Every thread of every Python process that imports PyTorch, whatever launcher
  or shell script starts it, and what the command leaves computing in the
  background. The one with the earliest fault gives the verdict. Work that ssh,
  srun, sbatch, docker or tmux starts is out of reach, so without --write they
  are refused. Put the check inside such a launcher:
    srun amp_regress check python train.py
    torchrun --nnodes 2 ... -m amp_regress python train.py
  Under torchrun the ranks agree on one verdict, and all exit with its status.
  Under another launcher, each gives its own.

  A model is the outermost module that is called or trained, under the name of
  the script's variable. The loss is what backward() gets, without the loss
  scale. In fp16, a last constant factor of 8 or more counts as a fixed scale.
  A step ends once every optimiser has had its turn, or the loop comes round.
  Without training, each outermost forward pass is a step, and its output is
  held to fp32's. --steps ends the whole command once it has trained that
  far; of forward passes alone, it ends only their process. Those may be an
  evaluation, so it first waits 1,000 more passes for training to begin, or 30
  seconds if there is no optimiser yet.

while it runs:
  A fault or finding is told once it is known. On a terminal, a long run also
  gets lines with the step, the time for each, and with --steps what remains.
  They go above the command's own progress bar.

notebooks:
  An .ipynb runs from top to bottom in its own folder, and stays as it is. A
  place such as train.ipynb#cell-3:7 counts the cells as "Run All" does. Magics
  and shell lines need IPython. In a running notebook, `%load_ext amp_regress`
  adds the cell magic `%%amp_regress`, which takes --emulate, --steps and
  --allow, and shows the verdict below the cell. That cell really runs: it
  trains your model, and writes its files. The emulated GPU exists only inside
  checked cells, so move the model to it in one of them.

comparing runs:
  amp_regress check --trace-ops --out before python train.py
  amp_regress check --steps 20 --golden tests/golden --accept python train.py
  `amp_regress diff --help` tells what is compared, and how closely. Tracing
  computes the fp32 shadow on every step, holds two copies of the trained
  weights on the host, and waits for a GPU after each op. Single ops are stored
  for the first 100 steps. A golden has its first step in full, and a sample of
  each later one. It is not recorded from a command that failed, and a run has
  to take as many steps as it has. If a command trains in several processes one
  after the other, their steps are joined.

how --explain reruns the command:
  Each rerun starts the whole command again, with the same seeds. The first
  changes nothing, and if it does not fail too, no fix is claimed. Reruns go
  twice as far as the fault, and at least 4 steps. With --steps they go at
  least 20, but no further than it says.
  Another precision is first tried as you would type it: as a flag, or an edit
  of your source, which is applied as Python imports it. All ranks have to be
  on one machine, and a rerun has no standard input.
"""
