-- A backend's state and health, from the facts in its record. It calls no Redis.

local function is_declared_by_hand(backend)
  return backend.by_flags == '1' or backend.by_api == '1'
end

local function is_declared(backend)
  return is_declared_by_hand(backend) or backend.by_kubernetes == '1'
end

-- `is_idle` says that it is known to have no request.
local function state_of(backend, is_idle)
  if backend.intent == 'remove' or not is_declared(backend) then
    return (backend.state == 'removed' or is_idle) and 'removed' or 'tainted'
  elseif backend.intent == 'drain' then
    return is_idle and 'drained' or 'draining'
  elseif backend.pod_problem ~= '' then
    return 'unready'
  elseif backend.health ~= 'up' then
    return backend.health == 'down' and 'down' or 'waiting'
  end
  return backend.asleep == '1' and 'asleep' or 'serving'
end

-- A backend is up while any replica reaches it, and down once all have failed, so one replica's
-- broken network takes nothing from the others. One that has never been up is not down.
local function health_after(health, has_passed, have_all_failed)
  if has_passed then
    return 'up'
  end
  return have_all_failed and health == 'up' and 'down' or health
end
