# docker build -f docker/cuda.Dockerfile -t pmoe:cuda .
# The devel image, as torch.compile needs a compiler and DeepSpeed looks for nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04@sha256:7d2f6a8c2071d911524f95061a0db363e24d27aa51ec831fcccf9e76eb72bc92

# Without the RDMA libraries, NCCL falls back from InfiniBand to TCP in silence.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install --no-cache-dir torch==2.16.0 torchvision==0.29.2
COPY . /src
RUN pip install --no-cache-dir "/src[s3]"

RUN useradd --create-home --uid 10001 pmoe && install -d -o pmoe /work /work/runs
USER 10001
WORKDIR /work
ENTRYPOINT ["pmoe"]
CMD ["--help"]
