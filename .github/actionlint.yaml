self-hosted-runner:
  labels: [cuda, metal]
config-variables: [PPLREG_BACKENDS]
