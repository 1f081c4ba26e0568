# shellcheck shell=bash
# Doing a piece of set-up once, although launchers run side by side and get interrupted.

# with_lock NAME COMMAND...
with_lock() {
  local file=$DEPS/locks/$1 descriptor
  shift
  has_program flock || die "flock is missing; it comes with util-linux"
  mkdir -p "$DEPS/locks" || die "cannot write to $ROOT"
  exec {descriptor}>"$file" || die "cannot write to $ROOT"
  if ! flock -n "$descriptor"; then
    # Launchers that start together each hold the lock for a moment, which is not worth a message.
    flock -w 2 "$descriptor" || { say "waiting for another launcher" && flock "$descriptor"; }
  fi
  "$@"
  # A daemon that COMMAND started would keep the descriptor, so closing is not enough.
  flock -u "$descriptor"
  exec {descriptor}>&-
}

# file_holds FILE TEXT
file_holds() {
  [[ -f $1 && $(<"$1") == "$2" ]]
}

# provision STAMP RECIPE COMMAND...: runs COMMAND unless it has already finished for this RECIPE,
# a text that holds everything the result depends on. COMMAND writes its output to $SETUP_LOG.
provision() {
  # Environments hold absolute paths, so a checkout that moved needs new ones.
  local stamp=$1 recipe=${DEPS%/*}$'\n'$2
  shift 2
  file_holds "$stamp" "$recipe" || with_lock dependencies provision_locked "$stamp" "$recipe" "$@"
}

provision_locked() {
  local stamp=$1 recipe=$2 SETUP_LOG=$DEPS/setup.log
  shift 2
  if file_holds "$stamp" "$recipe"; then return; fi
  rm -f "$stamp"
  : >"$SETUP_LOG"
  "$@"
  printf '%s\n' "$recipe" >"$stamp"
}

# read_list FILE: the lines of a requirements file, without comments.
read_list() {
  sed -E 's/[[:space:]]*(#.*)?$//; /^$/d' "$1"
}
