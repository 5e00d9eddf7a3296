apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwell
  labels:
    app.kubernetes.io/name: shardwell
spec:
  replicas: 0 # filled in from PODS in kustomization.yaml
  serviceName: shardwell
  podManagementPolicy: Parallel
  # A restart pauses training, and ends a resize that is under way: the operator says when.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwell
      shardwell/replica: "0"
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi} # five times the memory: see docs/operations.md
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardwell
        shardwell/replica: "0"
    spec:
      serviceAccountName: shardwell
      # They would set SHARDWELL_PORT=tcp://... for any ordinary Service of this name.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1800 # for a save that is under way
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardwell
      containers:
        - name: shard
          image: shardwell:0.3.0
          args: [serve]
          ports:
            - {name: api, containerPort: 8470}
          envFrom:
            - configMapRef: {name: shardwell}
            - configMapRef: {name: shardwell-client}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: SHARDWELL_SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: SHARDWELL_PEERS
              value: $(SCHEME)://shardwell-{shard}.shardwell.$(POD_NAMESPACE).svc:8470
            - name: SHARDWELL_TOKENS
              value: /secrets/tokens
            - name: SHARDWELL_TOKEN_FILE # for commands run with kubectl exec
              value: /secrets/tokens/admin
          # Equal requests and limits make the pod the last to be evicted.
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          # Saves and loads run off the event loop, so probes pass however long those take.
          startupProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 2
            timeoutSeconds: 10
          # Failing this one costs a recovery, so it takes five minutes of silence.
          livenessProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 30
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: shardwell-checkpoints}
        - name: tokens
          secret: {secretName: shardwell-tokens, defaultMode: 0440}
