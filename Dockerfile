# docker build -t megalm .
# NVIDIA's image brings torch, Transformer Engine, Apex and NCCL, built for each other.
ARG NGC_TAG=26.06-py3
FROM nvcr.io/nvidia/pytorch:${NGC_TAG}

COPY . /opt/megalm
RUN python /opt/megalm/tools/install_beside_torch.py

WORKDIR /workspace
CMD ["megalm", "doctor"]
