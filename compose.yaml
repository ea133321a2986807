services:
  finback:
    build: .
    image: finback
    command: --model-path ${MODEL:-deepseek-ai/DeepSeek-V2-Chat-0628} --tp ${TP:-8}
    environment:
      - HF_TOKEN
      - FINBACK_API_KEY
    ports:
      - "30000:30000"
    volumes:
      - ${WEIGHTS:-weights}:/weights
      - kernels:/kernels
    shm_size: 16gb  # for NCCL
    # For InfiniBand or RoCE between nodes, in place of `ports`:
    # network_mode: host
    # devices: [/dev/infiniband]
    ulimits:
      memlock: -1
      nofile: 65536
    stop_grace_period: 10m  # open requests finish first
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  weights:
  kernels:
