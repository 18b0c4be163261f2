# Prometheus alert rules. They expect the scrape job to be named fire-lookout.
groups:
  - name: fire-lookout
    rules:
      - alert: LookoutDown
        expr: up{job="fire-lookout"} == 0 or absent(up{job="fire-lookout"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Fire Lookout cannot be scraped.}
      - alert: LookoutErrors
        expr: |
          sum by (instance) (rate(bentoml_service_request_total{job="fire-lookout", endpoint="/detect", http_response_code=~"5.."}[5m]))
            / sum by (instance) (rate(bentoml_service_request_total{job="fire-lookout", endpoint="/detect"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of /detect requests fail or are refused for overload.}
      - alert: LookoutSlow
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(lookout_detect_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of images take more than 1 s.}
      - alert: LookoutChampionFailing
        expr: lookout_champion_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The champion cannot be loaded; an earlier model is serving.}
      - alert: LookoutCameraDrift
        expr: lookout_camera_drift == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Camera {{ $labels.camera }} differs from its history or from the training data."}
      - alert: LookoutCameraSilent
        expr: sum by (camera) (increase(lookout_camera_frames_total[30m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Camera {{ $labels.camera }} has sent no frame for 30 minutes."}
      - alert: LookoutCameraLimit
        expr: increase(lookout_camera_untracked_frames_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: There are more cameras than drift monitoring tracks.}
