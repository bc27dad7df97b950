# PYTHONPATH=. pmoe sweep examples/cosine_router.yaml --out runs/cosine
# The router of cosine_router.py beside the shipped expert choice.
base: tiny-vit
train: {steps: 300}
log: {every: 50}
study:
  models:
    expert-choice: {}
    cosine: {moe: {router: "examples.cosine_router:Cosine", sharpness: 10}}
  seeds: 3
