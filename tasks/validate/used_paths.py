"""The paths that a run needs on its nodes. A stale mount counts against a node only if one lies on it."""

import posixpath

from jobs.contract.data import Corpus
from tasks.data.sources import SAMPLE, SYNTHETIC, addresses
from tasks.lineage.training_state import trained_on
from tasks.provision.training_site import training_container
from tasks.runtime.run import Run


def host_parts(run: Run, corpus: Corpus | None = None) -> list[str]:
    """The arguments that have the node's script check its ports, its disks and its mounts."""
    return [*(f"uses={path}" for path in used_paths(run, corpus)), "host="]


def used_paths(run: Run, corpus: Corpus | None = None) -> list[str]:
    """List the paths. Without a `corpus`, the data is what the run has trained on, or else its sources."""
    cluster, train = run.cluster, run.settings.train
    container = training_container(run) or cluster.container
    named = [cluster.workdir, cluster.python, train.python, container.image]
    named += [train.init_from, train.resume_from, *_data_folders(run, corpus or trained_on(run, run.dir))]
    # A mount has a source and a target, and a variable may hold a search path.
    named += [part for text in [*container.mounts, *cluster.env.values()] for part in (text or "").split(":")]
    return sorted({posixpath.normpath(path) for path in named if path.startswith("/")})


def _data_folders(run: Run, corpus: Corpus | None) -> list[str]:
    """Once there are tokens, the text that they were made from is no longer read."""
    if corpus:
        return [posixpath.dirname(prefix) for prefix in corpus.prefixes]
    sources = [each for data in run.settings.data.by_corpus().values() for each in addresses(data)]
    paths = [
        run.cluster.locate(each) for each in sources if "://" not in each and each not in (SAMPLE, SYNTHETIC)
    ]
    # A list of thousands of files would outgrow a command line.
    return [posixpath.dirname(path) if posixpath.splitext(path)[1] else path for path in paths]
