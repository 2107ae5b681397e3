# An NGC image, with what NCCL needs to use AWS's EFA and what validation needs to measure it.
ARG BASE
FROM ${BASE}
ARG EFA_INSTALLER
ARG NCCL_PLUGIN
ARG NCCL_TESTS
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]

# The installer brings its own rdma-core and Open MPI. The rest of HPC-X stays, as torch links against it.
RUN export DEBIAN_FRONTEND=noninteractive \
 && apt-get update \
 && apt-get remove --yes --allow-change-held-packages ibverbs-utils libibverbs-dev libibverbs1 libmlx5-1 \
 && apt-get install --yes --no-install-recommends build-essential ca-certificates curl libhwloc-dev \
 && rm -rf /opt/hpcx/ompi /usr/local/mpi /opt/amazon/efa /opt/amazon/aws-ofi-nccl \
 && cd "$(mktemp -d)" \
 && curl -fsSL --retry 5 "https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_INSTALLER}.tar.gz" \
    | tar -xz --strip-components=1 \
 && ./efa_installer.sh -y --skip-kmod --skip-plugin --skip-limit-conf --no-verify \
 && rm -rf "$PWD" /var/lib/apt/lists/*

ENV OPAL_PREFIX=/opt/amazon/openmpi \
    PATH=/opt/nccl-tests/build:/opt/amazon/openmpi/bin:/opt/amazon/efa/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/aws-ofi-nccl/lib:/opt/amazon/efa/lib:/opt/amazon/openmpi/lib:${LD_LIBRARY_PATH}

RUN cd "$(mktemp -d)" \
 && curl -fsSL --retry 5 "https://github.com/aws/aws-ofi-nccl/releases/download/v${NCCL_PLUGIN}/aws-ofi-nccl-${NCCL_PLUGIN}.tar.gz" \
    | tar -xz --strip-components=1 \
 && ./configure --prefix=/opt/aws-ofi-nccl --enable-platform-aws --with-libfabric=/opt/amazon/efa \
    --with-mpi=/opt/amazon/openmpi --with-cuda=/usr/local/cuda \
 && make -j "$(nproc)" install \
 && rm -rf "$PWD" \
 && ldconfig

RUN mkdir -p /opt/nccl-tests \
 && curl -fsSL --retry 5 "https://github.com/NVIDIA/nccl-tests/archive/refs/tags/v${NCCL_TESTS}.tar.gz" \
    | tar -xz --strip-components=1 -C /opt/nccl-tests \
 && make -C /opt/nccl-tests -j "$(nproc)" MPI=1 MPI_HOME=/opt/amazon/openmpi CUDA_HOME=/usr/local/cuda

# MPI only starts nccl-tests, so it uses TCP and leaves EFA to NCCL.
ENV OMPI_MCA_pml=^cm,ucx \
    OMPI_MCA_btl=tcp,self \
    OMPI_MCA_btl_tcp_if_exclude=lo,docker0,veth_def_agent \
    PMIX_MCA_gds=hash

# Fail here, and not on every node of a training job, if the swap of libraries broke something.
RUN test -e /opt/aws-ofi-nccl/lib/libnccl-net.so \
 && test -x /opt/nccl-tests/build/all_reduce_perf \
 && fi_info --version \
 && python3 -c "import torch"
