# Your own script and its dependency, on Farflung's image. `docker compose build init` makes farflung:local.
ARG FARFLUNG_IMAGE=farflung:local
FROM ${FARFLUNG_IMAGE}
RUN pip install --no-cache-dir --quiet einops
COPY train.py /app/
# A script that does not name Farflung is made a learner too.
CMD ["farflung", "run", "--", "python", "train.py"]
