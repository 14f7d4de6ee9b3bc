#!/usr/bin/env bash
# Installs verl, LLaMA-Factory and Megatron-Energon under .cache/trainers, for `pytest -m trainers`.
# They need older libraries than vlmprep does, so each gets an environment of its own. All borrow torch from $PYTHON,
# and each gets only what its data path imports: no GPU runtime, no web UI.
set -euo pipefail

python=${PYTHON:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)/.cache/trainers

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

borrow_torch() {
    local site
    site=$(site_packages "$python")
    rm -rf "$root/borrowed"
    mkdir -p "$root/borrowed"
    shopt -s nullglob
    ln -s "$site"/{torch,functorch,triton,nvidia,cuda,sympy,mpmath,networkx}* "$root/borrowed"
}

# install NAME 'PACKAGES WITH THEIR DEPENDENCIES' 'PACKAGES WITHOUT'
install() {
    local environment=$root/$1 with without
    [[ $(cat "$environment/.installed" 2>/dev/null) == "$*" ]] && return
    read -ra with <<<"$2"
    read -ra without <<<"$3"
    echo "Installing $1"
    "$python" -m venv --clear --without-pip "$environment"
    echo "$root/borrowed" >"$(site_packages "$environment/bin/python")/borrowed.pth"
    local pip=("$python" -m pip --python "$environment/bin/python" install --quiet --no-compile)
    "${pip[@]}" "${with[@]}"
    "${pip[@]}" --no-deps "${without[@]}"
    echo "$*" >"$environment/.installed"
}

borrow_torch
install verl \
    "transformers>=5.5.3,<5.11 datasets qwen-vl-utils hydra-core ray tensordict==0.10.0 pydantic pylatexenc mathruler" \
    "verl==0.9.1"
install llamafactory \
    "transformers==5.6.0 datasets==4.0.0 accelerate==1.11.0 peft==0.18.1 trl==0.24.0 av<=16 omegaconf pydantic einops pillow" \
    "llamafactory==0.9.5 torchaudio"
install energon \
    "click filetype mfusepy multi-storage-client pillow rapidyaml s3fs tqdm webdataset av soundfile bitstring ebmlite sortedcontainers torch" \
    "megatron-energon==7.4.1"
install swift \
    "transformers<5.20 datasets>=4,<4.8.5 accelerate peft<0.21 trl<1 modelscope addict binpacking dacite einops json-repair pillow qwen-vl-utils scipy" \
    "ms-swift==4.6.0"
