#!/usr/bin/env bash
# For your own CI: fails when the saved plan no longer launches, fits or wins, or when cluster.toml has changed.
# The plan was made with:
#   planner recommend llama-3.1-8b --cluster cluster.toml --seq-len 8192 --global-batch 256 -o plan.json
set -euo pipefail
cd "$(dirname "$0")"
planner check --tolerance 2% plan.json
