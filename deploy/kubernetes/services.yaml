apiVersion: v1
kind: Service
metadata:
  name: app-supervisor
spec:
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# Resolves to every ready pod: for gRPC clients, which balance for themselves, and for `--admin`.
apiVersion: v1
kind: Service
metadata:
  name: app-supervisor-pods
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: admin, port: 50052, targetPort: admin}
    - {name: metrics, port: 9464, targetPort: metrics}
