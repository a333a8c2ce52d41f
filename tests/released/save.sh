#!/usr/bin/env bash
# Saves a release's plans, profiles, clusters and public names in the folder VERSION beside this script.
# Run it once, with the release itself and its torch extra installed. What it saves is never edited.
set -euo pipefail
version=${1:?Usage: save.sh VERSION}
here=$(cd "$(dirname "$0")" && pwd)
examples=../../../examples
cd "$here/$version"
[[ $(planner --version) == "planner $version".* ]]
save() { planner "${@:2}" -o "$1" >/dev/null; }

measured=$examples/measurements
save clusters/built-in.toml cluster show gb200-nvl72 --nodes 18
save clusters/imported.toml cluster import $measured/{topo.txt,topology.conf,all_reduce.log}
save clusters/mixed.json cluster show $examples/clusters/mixed.toml
save clusters/sites.yaml cluster show $examples/clusters/two-sites.toml
for suffix in toml json yaml; do
    save clusters/calibrated.$suffix calibrate $measured/{all_reduce.log,runs.csv} --cluster dgx-h100 --nodes 4
done

for model in gpt-oss-20b deepseek-v3 t5-small resnet-50; do
    save profiles/$model.json profile $model
done
save profiles/traced-config.json profile inputs/config.json --from-code
save profiles/traced-unet.json profile $examples/models/diffusion.py:unet
save profiles/measured.json profile $examples/models/mlp.py:build --measure

small=(--cluster dgx-a100 --global-batch 64)
for trainer in megatron deepspeed torchtitan accelerate pytorch; do
    save plans/$trainer.json recommend llama-3.2-3b "${small[@]}" --nodes 2 --target $trainer --top 1
done
save plans/per-layer.json recommend gemma-2-9b --cluster dgx-h100 --nodes 2 --seq-len 8k --global-batch 256 \
    --target pytorch --top 0
save plans/zero-bubble.json estimate inputs/config.json "${small[@]}" --target torchtitan \
    --fix pp=2,virtual_stages=2,schedule=zero-bubble,zero=2
save plans/experts.json estimate qwen3-30b-a3b --cluster dgx-h100 --nodes 4 --precision fp8 --target megatron \
    --fix ep=8,pp=2,virtual_stages=2,zero=1,dispatcher=deepep,overlap_experts=true,recompute=selective
save plans/context.json estimate llama-3.1-8b --cluster dgx-h100 --nodes 2 --seq-len 64k --global-batch 16 \
    --target megatron --fix tp=2,cp=4,zero=1,overlap_tp=true,sequence_parallel=true,recompute_layers=4
save plans/lora.json recommend llama-3.2-1b --cluster 2xrtx-4090 --global-batch 16 --set adapter=lora --top 0
save plans/qlora.json recommend llama-3.1-8b --cluster 1xrtx-4090 --seq-len 2k --global-batch 16 \
    --set adapter=qlora,adapter_rank=64 --top 0
save plans/offload.json estimate llama-3.2-3b --cluster 2xrtx-4090 --global-batch 16 --target deepspeed \
    --fix zero=3,offload=parameters,recompute=full
save plans/powersgd.json recommend gpt2 --cluster aws-g5 --nodes 4 --set nic_gbps=5 --global-batch 64 \
    --allow powersgd --top 0
save plans/diloco.json estimate llama-3.2-1b --cluster clusters/sites.yaml --global-batch 256 --target pytorch \
    --allow diloco --fix sync=diloco,zero=2,shard_size=8
save plans/mixed-hardware.json recommend llama-3.2-3b --cluster clusters/mixed.json --global-batch 256 --top 0
save plans/hosts.json estimate llama-3.2-3b --cluster clusters/imported.toml --hosts gpu01,gpu05,gpu02,gpu06 \
    --fix tp=2,zero=1
save plans/files.json recommend inputs/config.json --cluster inputs/lab.yaml --nodes 2 --tokens 10B --top 1
save plans/calibrated.json estimate llama-3.2-3b --cluster clusters/calibrated.toml --fix zero=1
save plans/traced.json recommend profiles/traced-unet.json "${small[@]}" --top 0
save plans/from-megatron.json estimate --from $examples/trainers/megatron_llama.sh --cluster dgx-h100
save plans/from-deepspeed.json estimate llama-3.2-3b --from $examples/trainers/ds_config.json --cluster dgx-h100 \
    --seq-len 4096
save plans/from-accelerate.json estimate llama-3.2-3b --from $examples/trainers/accelerate.yaml --cluster dgx-h100 \
    --global-batch 64

python "$here/public_names.py" >names.json
