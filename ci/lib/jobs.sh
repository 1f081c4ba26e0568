# shellcheck shell=bash
# How many compilers this machine can run at once.

# A file that includes LibTorch can take this much.
JOB_MEMORY_KIB=$((2 * 1024 * 1024))

available_memory_kib() {
  local available limit file
  available=$(sed -nE 's/^MemAvailable: *([0-9]+).*/\1/p' /proc/meminfo)
  # In a container, /proc/meminfo describes the host.
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    [[ -r $file ]] || continue
    limit=$(<"$file")
    if [[ $limit != max ]] && ((limit / 1024 < available)); then available=$((limit / 1024)); fi
  done
  echo "$available"
}

job_count() {
  local cores fitting
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  # nproc obeys OpenMP's variables, which people set to 1 for training.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  fitting=$(($(available_memory_kib) / JOB_MEMORY_KIB))
  echo $((fitting < 1 ? 1 : fitting < cores ? fitting : cores))
}
