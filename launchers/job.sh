# Shared by the torchrun, mpirun and Slurm scripts. Their arguments are
#     [OPTIONS FOR THE LAUNCHER] [-- ARGUMENTS FOR streamschool run]
# This sets `options`, and `run`, the command for each process. PYTHON names an interpreter that has the
# course installed; without it, .venv is made and used.

options=()
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
(($#)) && shift
(($#)) || set -- 04 07

if [[ -z ${PYTHON:-} ]]; then
    "$launchers/start" --help >/dev/null
    PYTHON=$launchers/../.venv/bin/python
fi
run=("$PYTHON" -m streamschool run "$@")

# mpirun and srun have no store, so the ranks meet in a file. Every node must see the current directory.
make_rendezvous() {
    STREAMSCHOOL_RENDEZVOUS=$(mktemp -d "$PWD/.rendezvous-XXXXXX")
    export STREAMSCHOOL_RENDEZVOUS
    trap 'rm -rf "$STREAMSCHOOL_RENDEZVOUS"' EXIT
}
