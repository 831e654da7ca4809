# A worker with its weights and its executables inside, so it starts with no download or compile.
# From the repository's root:
#   docker build --file deploy/Dockerfile --tag shapebuckets --build-arg MODEL=OWNER/NAME .
#   docker run --publish 127.0.0.1:8000:8000 --env SHAPEBUCKETS_TOKEN=TOKEN shapebuckets
# For your own model, copy its files in, and set SHAPEBUCKETS_MODELS in place of SHAPEBUCKETS_MODEL.
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md /src/
COPY shapebuckets /src/shapebuckets
COPY pytest_shapebuckets /src/pytest_shapebuckets
COPY service /src/service
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[service]" \
    && useradd --create-home --uid 1000 worker
USER 1000
WORKDIR /home/worker

# These are variables and not flags, so that the build and the container agree on what is warm.
ARG MODEL=sentence-transformers/all-MiniLM-L6-v2
ARG MAX_BATCH=16
ENV SHAPEBUCKETS_MODEL=$MODEL
ENV SHAPEBUCKETS_MAX_BATCH=$MAX_BATCH
ENV SHAPEBUCKETS_CACHE_DIR=cache
RUN ["shapebuckets", "serve", "--warm-and-exit"]

ENV HF_HUB_OFFLINE=1
EXPOSE 8000
ENTRYPOINT ["shapebuckets", "serve", "--host", "0.0.0.0"]
