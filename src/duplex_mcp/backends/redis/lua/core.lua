-- The files of this folder are joined into one script, in the order core, streams, sessions, workers, main.
-- ARGV holds the settings as JSON, the name of an operation, and its arguments. Times are in milliseconds.
-- Every name arrives percent-encoded, so none holds a colon or a space. docs/redis.md describes the keys.

local settings = cjson.decode(ARGV[1])
local me = settings.worker
local call = redis.call
local operations = {}

local time = call('TIME')
local precise_now = time[1] * 1000 + time[2] / 1000
local now = math.floor(precise_now)

local function key(name)
  return settings.prefix .. name
end

-- Make a shared key last at least until then.
local function keep(name, expiry)
  if call('PEXPIRETIME', name) < expiry then call('PEXPIREAT', name, expiry) end
end

local function enter(index, score, member, expiry)
  call('ZADD', index, score, member)
  keep(index, expiry)
end

-- The next members of an index whose scores are all 0. Unlike a scan, this never repeats one.
local function page(index, after, count)
  return call('ZRANGE', index, after == '' and '-' or '(' .. after, '+', 'BYLEX', 'LIMIT', 0, count)
end

local function is_alive(worker)
  return call('EXISTS', key('worker:' .. worker)) == 1
end

local function post(worker, kind, body)
  local posted = call('HINCRBY', key('worker:' .. worker), 'posted', #body)
  call('XADD', key('mailbox:' .. worker), '*', kind, body, 'posted', posted)
end

-- Something to clear up should this worker die: "session" or "session:stream:call".
local function add_duty(duty)
  if me == '' then return end
  call('SADD', key('duties:' .. me), duty)
  keep(key('duties:' .. me), now + settings.retention)
  enter(key('workers'), now, me, now + settings.retention)
end

local function remove_duty(worker, duty)
  call('SREM', key('duties:' .. worker), duty)
end

-- The sessions that this operation has ended.
local closed = {}

-- The readers to wake when the operation ends, by worker.
local wakes = {}

local function wake(stream)
  if stream.reader == '' then return end
  if stream.worker ~= me then
    if stream.woken == 1 then return end  -- one wake-up in the mail is enough until the reader takes
    stream.woken = 1
  end
  wakes[stream.worker] = wakes[stream.worker] or {}
  table.insert(wakes[stream.worker], stream.reader)
end
