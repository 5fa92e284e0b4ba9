# Dagster's instance settings. Copy this file into $DAGSTER_HOME.
telemetry:
  enabled: false
concurrency:
  runs:
    max_concurrent_runs: 1 # manually launched runs are queued too
run_monitoring:
  enabled: true
  max_runtime_seconds: 1209600 # a timeout, so that a crashed host's run cannot block the schedule
