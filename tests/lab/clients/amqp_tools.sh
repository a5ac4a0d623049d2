#!/usr/bin/env bash
# Scenarios for the rabbitmq-c tools. usage: LAB_URL=amqp://... amqp_tools.sh MODE
set -euo pipefail
url_arguments=(--url "${LAB_URL%/}")

case $1 in
work-queue)
  amqp-declare-queue "${url_arguments[@]}" --durable --queue backups
  amqp-consume "${url_arguments[@]}" --heartbeat 2 --queue backups --count 9 --prefetch-count 3 cat &
  for round in 0 1 2; do
    ((round == 0)) || sleep 4.7
    printf 'volume %s\n' "$round"{a,b,c} |
      amqp-publish "${url_arguments[@]}" --persistent --line-buffered --routing-key backups
  done
  wait $!
  ;;
missing-queue) ! amqp-consume "${url_arguments[@]}" --queue bakcups cat ;;
*) echo "unknown mode $1: expected work-queue or missing-queue" >&2; exit 2 ;;
esac
