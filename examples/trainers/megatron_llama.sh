#!/bin/bash
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
# A Megatron-LM job as people write them, for `planner estimate --from`.

CHECKPOINTS=$1
DATA=$2
TP=${TP:-4}
PP=2
SEQ_LEN=4096

MODEL_ARGS=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --seq-length "$SEQ_LEN" --max-position-embeddings $((2 * SEQ_LEN))
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --vocab-size 128256
    --attention-dropout 0 --hidden-dropout 0
)
PARALLEL_ARGS="--tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP --use-distributed-optimizer"
if [ "$TP" -gt 1 ]; then
    PARALLEL_ARGS="$PARALLEL_ARGS --sequence-parallel"
fi

export CUDA_DEVICE_MAX_CONNECTIONS=1
# shellcheck disable=SC2086
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node 8 pretrain_gpt.py "${MODEL_ARGS[@]}" $PARALLEL_ARGS \
    --micro-batch-size 1 --global-batch-size 256 --bf16 --grad-reduce-in-bf16 \
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \
    --lr 3e-4 --train-iters 10000 --data-path "$DATA" --save "$CHECKPOINTS"
