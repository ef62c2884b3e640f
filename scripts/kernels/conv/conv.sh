#!/usr/bin/env bash
exec "$(dirname "${BASH_SOURCE[0]}")/../../../run" workflow conv "$@"
