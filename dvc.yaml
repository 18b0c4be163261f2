# The cached part of the pipeline. `lookout run` walks it with one Prefect task per stage; `dvc repro` does the same work.
# .lookout/stage starts a stage with the Python that last ran `lookout` in this workspace.
stages:
  # Creates .lookout where git has not: in a fresh clone, or under `dvc exp run --temp`.
  init:
    cmd: test -e .lookout/code/.keep || lookout init
    outs:
      - .lookout/code/.keep:
          cache: false
          persist: true

  # Gives each stage its effective settings and a fingerprint of the code it imports, so that an edit reruns only what
  # it reaches. .lookout/code links to the installed packages.
  plan:
    cmd: exec sh .lookout/stage plan
    deps:
      - .lookout/code/.keep
      - .lookout/code/fire_core
      - .lookout/code/pipelines
    params: [sources, demo, split, models, verifier, false_alarm_rate, change, false_alerts_per_day]
    outs:
      - store/plan.json:
          cache: false

  merge:
    cmd: exec sh .lookout/stage merge
    deps:
      - store/inputs/sources
    params:
      - store/plan.json: [merge]
    outs:
      - store/demo
      - store/merged

  split:
    cmd: exec sh .lookout/stage split
    deps:
      - store/merged
      - store/inputs/split
    params:
      - store/plan.json: [split]
    outs:
      - store/splits
      - store/ledger.jsonl:
          persist: true

  report:
    cmd: exec sh .lookout/stage report
    deps:
      - store/merged
      - store/splits
    params:
      - store/plan.json: [report]
    outs:
      - store/data-report.html

  # Packs are large, made bit by bit and easy to make again, so they stay out of the cache.
  preprocess:
    cmd: exec sh .lookout/stage preprocess
    deps:
      - store/splits/train.jsonl
      - store/splits/val.jsonl
    params:
      - store/plan.json: [preprocess]
    outs:
      - store/packs:
          persist: true
          cache: false

  parent:
    cmd: exec sh .lookout/stage parent
    deps:
      - store/splits/train.jsonl
      - store/inputs/parent
    params:
      - warm_start
      - parent
      - store/plan.json: [parent]
    outs:
      - store/parent

  # The two JSON files stand for this model's own pack and parent: another model's may change without retraining it.
  train:
    foreach: ${models}
    do:
      cmd: exec sh .lookout/stage train ${key}
      deps:
        - store/splits/train.jsonl
        - store/splits/val.jsonl
        - store/packs/${key}.json
        - store/parent/${key}.json
      params:
        - store/plan.json:
            - train.${key}
      outs:
        - store/models/${key}/trained/model.safetensors
      plots:
        - store/models/${key}/trained/history.csv:
            x: epoch
            y: loss

  # Also trains the model's verifier, which needs the exported model's predictions, and chooses the thresholds.
  export:
    foreach: ${models}
    do:
      cmd: exec sh .lookout/stage export ${key}
      deps:
        - store/models/${key}/trained/model.safetensors
        - store/splits/train.jsonl
        - store/splits/val.jsonl
        - store/splits/train.unboxed.jsonl
        - store/splits/train.clips.jsonl
        - store/splits/val.clips.jsonl
      params:
        - store/plan.json: [export]
      outs:
        - store/models/${key}/bundle
        - store/models/${key}/trained/batch.jpg

  # Runs the model only on the images that .lookout/cache/predictions has no result for.
  predict:
    foreach: ${models}
    do:
      cmd: exec sh .lookout/stage predict ${key}
      deps:
        - store/models/${key}/bundle
        - store/splits/val.jsonl
        - store/splits/test.jsonl
      params:
        - store/plan.json: [predict]
      outs:
        - store/models/${key}/predictions

  evaluate:
    foreach: ${models}
    do:
      cmd: exec sh .lookout/stage evaluate ${key}
      deps:
        - store/models/${key}/bundle
        - store/models/${key}/predictions
        - store/splits/val.jsonl
        - store/splits/test.jsonl
      params:
        - store/plan.json: [evaluate]
      outs:
        - store/models/${key}/evaluation/confusion.png
        - store/models/${key}/evaluation/detections.jpg
        - store/models/${key}/evaluation/false_alarms.jpg
        - store/models/${key}/evaluation/misses.jpg
        - store/models/${key}/evaluation/pr_curve.png
      metrics:
        - store/models/${key}/evaluation/metrics.json
      plots:
        - store/models/${key}/evaluation/pr_curve.csv:
            x: recall
            y: precision
            template: scatter

  # The change model. Without footage, or with `change: null`, these three stages write empty outputs.
  train_change:
    cmd: exec sh .lookout/stage train_change
    deps:
      - store/splits/train.clips.jsonl
    params:
      - store/plan.json: [train_change]
    outs:
      - store/change/trained

  export_change:
    cmd: exec sh .lookout/stage export_change
    deps:
      - store/change/trained
      - store/splits/train.clips.jsonl
    params:
      - store/plan.json: [export_change]
    outs:
      - store/change/bundle

  evaluate_change:
    cmd: exec sh .lookout/stage evaluate_change
    deps:
      - store/change/bundle
      - store/splits/val.clips.jsonl
      - store/splits/test.clips.jsonl
    params:
      - store/plan.json: [evaluate_change]
    metrics:
      - store/change/evaluation/metrics.json
    outs:
      - store/change/evaluation/plots
