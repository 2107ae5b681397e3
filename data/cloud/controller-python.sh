
# A run's controller needs Python 3.11 or newer, and Ubuntu 22.04 comes with 3.10.
if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    apt-get -o DPkg::Lock::Timeout=600 update &&
        DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --yes python3.11-venv ||
        echo "python3.11 could not be installed, so --detach will need controller.python."
fi
