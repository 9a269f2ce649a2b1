-- Makes the backend records follow the selections. Of a backend that the flags or the API
-- declare too, only the pod's own fields are written.
--include lib/fleet/backend
--include lib/fleet/selection
--export follow_selections, review_selections

local GLANCED = {
  'address', 'role', 'group', 'by_flags', 'by_api',
  'by_kubernetes', 'pod', 'pod_uid', 'pod_problem', 'pod_selection', 'pod_seen',
}

-- An operator's command is about the pod: it moves with it, and does not stay with the address.
local MOVED_WITH_A_POD = { 'intent', 'reason', 'stamp', 'weight' }

local function facts_of(pod, backend)
  local facts = {
    by_kubernetes = '1', pod = pod.name, pod_uid = pod.uid, pod_problem = pod.problem,
    pod_selection = pod.selection,
  }
  if not is_declared_by_hand(backend) then
    facts.role, facts.group = pod.role, pod.group
  end
  return facts
end

local function is_up_to_date(backend, pod)
  for field, value in pairs(facts_of(pod, backend)) do
    if backend[field] ~= value then
      return false
    end
  end
  return true
end

local function write_pod(backend, pod, version, event)
  for field, value in pairs(facts_of(pod, backend)) do
    backend[field] = value
  end
  backend.pod_seen = version
  save_backend(backend, event)
end

local function add_pod(pod, version, at_old_address)
  local backend = new_backend(pod.address, 'http://' .. pod.address, pod.role)
  for field, value in pairs(at_old_address or NONE) do
    backend[field] = value
  end
  unlist(pod.address) -- or it would start with the load of the pod before it
  write_pod(backend, pod, version, 'add')
end

-- pod_uid stays, so that the next pod on this address is known to be another.
local function undeclare_pod(backend)
  backend.by_kubernetes, backend.pod_problem = '0', ''
  if is_declared(backend) then
    backend.pod = ''
  end
  save_backend(backend, is_declared(backend) and 'update' or 'taint')
end

-- Sets `pods_lag` if the script runs out of time, and heartbeats go on from there.
-- `declared`, if given, has the names of the selections that live replicas still have.
local function follow_selections(declared)
  local versions, claims, waiting = read_claims()

  -- After Redis has lost state, a restored record may know more than the reports so far.
  local function is_ahead(backend)
    local version = versions[backend.pod_selection]
    if version then
      return is_older(version, backend.pod_seen)
    end
    return not declared or declared[backend.pod_selection]
  end

  local leaving = {}
  for _, address in ipairs(redis.call('ZRANGE', key('backends'), 0, -1)) do
    local backend = glance_at(address, GLANCED)
    local is_pod = backend.by_kubernetes == '1'
    local pod = claims[backend.address] or (is_pod and waiting[backend.pod_uid .. backend.role])
    if is_pod and is_ahead(backend) then
      claims[backend.address] = nil
    elseif pod and not is_another_pod(backend, pod.uid) then
      claims[backend.address] = nil
      if may_save() and not is_up_to_date(backend, pod) then
        write_pod(read_backend(address), pod, versions[pod.selection], 'pod')
      end
    elseif is_pod then
      leaving[backend.pod_uid .. backend.role] = glance_at(address, MOVED_WITH_A_POD)
      if not pod and may_save() then
        undeclare_pod(read_backend(address))
      end
    end
  end
  for _, pod in pairs(claims) do
    local at_old_address = leaving[pod.uid .. pod.role]
    local is_commanded = at_old_address and at_old_address.stamp ~= '0'
    if is_commanded or may_save() then -- a later script would not find the old record
      add_pod(pod, versions[pod.selection], at_old_address)
    end
  end
  redis.call('HSET', key('meta'), 'pods_lag', may_save() and '0' or '1')
end

-- Drops the selections that are not in `declared`, a set of names, and with them their pods.
local function review_selections(declared)
  for _, name in ipairs(redis.call('HKEYS', key('selections'))) do
    if not declared[name] then
      redis.call('HDEL', key('selections'), name)
    end
  end
  follow_selections(declared)
end
