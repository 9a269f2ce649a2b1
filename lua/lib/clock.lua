-- Redis's time, the membership version, and the recovery window.
--include lib/config

local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

local started -- read at most once in a script

local function microseconds()
  if not started then
    local time = redis.call('TIME')
    started = time[1] * 1e6 + time[2]
  end
  return started
end

local function meta(field)
  return tonumber(redis.call('HGET', key('meta'), field)) or 0
end

-- Versions are times, so they do not start again after a flush and can serve as stamps.
local function next_version()
  local version = math.max(now(), meta('version') + 1)
  redis.call('HSET', key('meta'), 'version', version)
  return version
end

local function is_silent()
  return now() > meta('silent_after')
end

-- While recovering, missing heartbeats and leases may only mean that their owners are not back.
local function is_recovering()
  return is_silent() or now() < meta('recovering_until')
end

local function request_review()
  redis.call('HSET', key('meta'), 'review', 1)
end

local function start_recovery(ttl)
  redis.call('HSET', key('meta'), 'recovering_until', now() + ttl, 'uncertain', 1)
  is_uncertain = true
  request_review()
end

local function beat(ttl, description)
  if is_silent() then
    start_recovery(ttl)
  end
  -- Half a TTL, so that a shorter outage leaves everyone time to come back before their key ends.
  redis.call('HSET', key('meta'), 'silent_after', now() + math.floor(ttl / 2))
  redis.call('SET', key('replica', replica), description, 'PX', ttl)
end
