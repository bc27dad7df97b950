# docker build -f docker/cpu.Dockerfile -t pmoe:cpu .
FROM python:3.12.11-slim-bookworm@sha256:519591d6871b7bc437060736b9f7456b8731f1499a57e22e6c285135ae657bf7

# torch.compile needs a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.16.0 torchvision==0.29.2
COPY . /src
RUN pip install --no-cache-dir "/src[s3]"

RUN useradd --create-home --uid 10001 pmoe && install -d -o pmoe /work /work/runs
USER 10001
WORKDIR /work
ENTRYPOINT ["pmoe"]
CMD ["--help"]
