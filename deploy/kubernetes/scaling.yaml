apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: app-supervisor
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: app-supervisor}
  minReplicas: 3
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: app-supervisor
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: app-supervisor}
