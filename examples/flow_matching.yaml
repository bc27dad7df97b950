# PYTHONPATH=. pmoe train examples/flow_matching.yaml --ranks 2
# The network and the task of flow_matching.py, on the embedded digits.
data: {shards: digits, validation: 200}
model: {kind: "examples.flow_matching:Denoiser", dim: 64, depth: 3}
moe: {router: expert_choice, experts: 4, hidden: 128}
task: {kind: "examples.flow_matching:FlowMatching"}
train: {batch_size: 64, steps: 3000, ema: 0.99}
optim: {name: adamw, lr: 0.005, warmup_steps: 20, schedule: cosine, clip: 1}
eval: {every: 500}
log: {every: 100}
