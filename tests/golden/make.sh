#!/usr/bin/env bash
# Makes the golden plans from nothing. To accept a change to them, `planner check --exact --update` is enough.
set -euo pipefail
cd "$(dirname "$0")"
plan() { planner recommend "${@:2}" -o "$1.json" | sed -n 1,7p; }

plan one-gpu gpt2 --cluster 1xrtx-4090 --global-batch 64
plan one-gpu-qlora llama-3.1-8b --cluster 1xrtx-4090 --seq-len 2048 --global-batch 16 --set adapter=qlora
plan dense-8b llama-3.1-8b --cluster dgx-h100 --nodes 8 --seq-len 8192 --global-batch 512
plan dense-70b llama-3.1-70b --cluster dgx-h100 --nodes 16 --seq-len 8192 --global-batch 512
plan dense-70b-tight llama-3.1-70b --cluster dgx-h100 --nodes 4 --seq-len 8192 --global-batch 256
plan dense-405b llama-3.1-405b --cluster dgx-h100 --nodes 2048 --seq-len 8192 --global-batch 2048
plan 24-gpus llama-2-7b --cluster dgx-a100 --nodes 3 --seq-len 4096 --global-batch 192
plan long-context llama-3.1-8b --cluster dgx-h100 --nodes 4 --seq-len 131072 --global-batch 16
plan slow-network llama-2-7b --cluster dgx-a100 --nodes 4 --global-batch 256 \
    --set fabric=tcp --set nics_per_node=1 --set nic_gbps=10
plan pcie gpt2 --cluster 4xrtx-4090 --global-batch 256
plan moe-mixtral mixtral-8x7b --cluster dgx-h100 --nodes 8 --seq-len 4096 --global-batch 256
plan moe-deepseek deepseek-v3 --cluster gb200-nvl72 --nodes 64 --seq-len 4096 --global-batch 4096 --precision fp8
plan large-vocabulary gemma-2-9b --cluster dgx-h100 --nodes 2 --seq-len 8192 --global-batch 256
plan encoder-decoder t5-11b --cluster aws-p4d --nodes 2 --seq-len 512 --global-batch 512
plan convolutions resnet-50 --cluster dgx-a100 --nodes 2 --global-batch 4096

fabrics=../../examples/clusters
plan oversubscribed llama-3.1-70b --cluster $fabrics/oversubscribed.toml --seq-len 4096 --global-batch 256
plan rail-only mixtral-8x7b --cluster $fabrics/rail-only.toml --seq-len 4096 --global-batch 256
plan mixed llama-3.1-70b --cluster $fabrics/mixed.toml --seq-len 4096 --global-batch 256
plan two-sites llama-3.1-70b --cluster $fabrics/two-sites.toml --seq-len 4096 --global-batch 512
plan non-blocking llama-3.1-70b --cluster $fabrics/non-blocking.toml --seq-len 4096 --global-batch 512
