# Two images: `serve`, which has no PyTorch, and `train`. Build from the repository's root.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS serve-build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 NUMBA_CACHE_DIR=/opt/nextitem/compiled
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/nextitem && /opt/nextitem/bin/pip install -c constraints.txt . \
    && /opt/nextitem/bin/python scripts/compile-kernels.py && chmod -R a+rX /opt/nextitem/compiled

# The brief training only fills Numba's cache.
FROM serve-build AS train-build
RUN scripts/install-cpu-torch /opt/nextitem/bin/python \
    && /opt/nextitem/bin/pip install -c constraints.txt ".[train]" \
    && rm -rf /opt/nextitem/lib/python3*/site-packages/torch/include \
        /opt/nextitem/lib/python3*/site-packages/torch/test \
    && /opt/nextitem/bin/nextitem simulate shop --users 200 --items 60 --events 4000 \
    && /opt/nextitem/bin/nextitem train shop/events.csv --items shop/items.csv --steps 5 \
    && chmod -R a+rX /opt/nextitem/compiled

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home nextitem && install -d -o nextitem -g nextitem /data
ENV PATH=/opt/nextitem/bin:$PATH PYTHONUNBUFFERED=1 NEXTITEM_HOME=/data NUMBA_CACHE_DIR=/opt/nextitem/compiled
USER 10001
WORKDIR /home/nextitem
ENTRYPOINT ["nextitem"]

FROM runtime AS train
COPY --from=train-build /opt/nextitem /opt/nextitem
CMD ["train", "--watch"]

FROM runtime AS serve
COPY --from=serve-build /opt/nextitem /opt/nextitem
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=2m \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
