apiVersion: apps/v1
kind: Deployment
metadata:
  name: app-supervisor
spec:
  # The autoscaler in scaling.yaml sets the replicas. A number here would reset them at each apply.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Above shutdown_delay plus drain_timeout.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: app-supervisor}
      containers:
        - name: supervisor
          image: app-supervisor
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
            - {name: admin, containerPort: 50052}
          # Passes once every app has started, so a broken image never takes a good one's place.
          startupProbe:
            httpGet: {path: /startupz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          # These two speak for the front. One sick app fails neither.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          # At 90% of the memory limit the front kills its largest worker, before the kernel kills them all.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /srv/config, readOnly: true}
            - {name: secrets, mountPath: /srv/secrets, readOnly: true}
            - {name: state, mountPath: /srv/state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: app-supervisor}}
        - {name: secrets, secret: {secretName: app-supervisor-tokens, defaultMode: 0440}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
